"""Turns what earlier releases have stored into today's form, at the moment when it is opened.

No other package knows about formats 1 to 3.
"""
