"""Agents' logs and traces, in which many rows make one session.

`logs.py` lists the kinds of log. Each kind has a reader, which turns a session's events into threads. A thread is one
path through the session, written as an ordinary row of messages. `records.py` parses the threads and merges them into
trees, so that each turn is trained once.
"""
