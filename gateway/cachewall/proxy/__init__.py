"""The tenants' routes and the request path. Start reading at `pipeline.py`."""
