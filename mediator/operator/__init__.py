"""What an operator uses: the API, the console and webhooks."""
