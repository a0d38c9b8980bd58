"""The subprocess that answers a front end's requests, so that the front end needs no heavy import."""
