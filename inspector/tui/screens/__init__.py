"""The dashboard's screen, a lesson's, and the dialogs that open over them."""
