"""Question sets that ablated models are graded on, and their graders."""
