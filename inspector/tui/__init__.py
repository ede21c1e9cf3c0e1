"""The Textual dashboard."""

import os

# Textual holds a repaint until its next frame is due, and reads this on import. We pace our own redraws.
os.environ.setdefault("TEXTUAL_FPS", "500")
