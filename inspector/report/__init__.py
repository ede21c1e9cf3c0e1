"""An analysis as terminal text or JSON."""
