"""`bagtag demo`, and the scripted models that it runs on."""
