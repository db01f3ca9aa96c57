"""Backward and step: the library that both users' loops and the trainer call."""
