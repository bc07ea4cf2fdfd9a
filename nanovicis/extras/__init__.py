"""All that the toy's and ImageNet's commands do not need. Each file is imported only where it is asked for."""
