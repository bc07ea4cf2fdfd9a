"""What eval.py needs beside its loop: classifiers that judge, retrieval, and the table of scores."""
