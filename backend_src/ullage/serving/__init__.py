"""The async engine that `model.py` hosts: admission, text in and out, journal and supervisor."""
