"""What eval.py needs beside its loop: judges, plain neighbours, and the table of scores."""
