"""The web app: server-rendered pages on the service layer."""
