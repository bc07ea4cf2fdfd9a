"""The networks that VICIS does not train, and the authors' published model."""
