"""Commands over the admin client, one file for each subject. Read topic.py first."""
