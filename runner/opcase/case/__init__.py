"""Case files: from text to a Node, a draft, a plan and its tensors, and back to text."""
