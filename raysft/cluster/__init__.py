"""Joining or starting Ray, and running functions on it or in this process."""
