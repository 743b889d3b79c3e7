"""The web console, its JSON API and metrics. Read app.py first.

It runs on a thread of its own, and reaches brokers through the admin client like any other program. ports.py
opens its ports, api/ has the endpoints, http/ what every request passes, and static/ the page.
"""
