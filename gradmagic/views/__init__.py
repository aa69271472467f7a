"""Turns a Report into text, HTML and the widget. Views never see live tensors."""
