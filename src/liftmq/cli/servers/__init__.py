"""Commands that run servers, or look at their settings and stores. Read serve.py first."""
