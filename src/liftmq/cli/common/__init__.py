"""What the commands share: options, output, and the way to a cluster. Read app.py first."""
