"""An analysis as terminal text, JSON or HTML."""
