"""The console: pages that the gateway renders, and one small script that keeps them fresh and calls the API."""
