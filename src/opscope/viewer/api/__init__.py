"""The viewer's JSON API. Each route handler takes a snapshot and the query parameters, and returns JSON."""
