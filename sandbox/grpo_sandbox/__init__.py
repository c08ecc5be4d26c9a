"""The sandbox router: runs the programs that a model writes, and grades their output."""
