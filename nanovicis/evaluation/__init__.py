"""What eval.py needs beside its loop: judges, nearest neighbours, and the table of scores."""
