"""Mechanical fixes that several causes share. A fix that serves one cause is in that cause's file."""
