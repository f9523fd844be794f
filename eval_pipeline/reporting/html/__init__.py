"""The templates, stylesheet and charts that the web app and the offline files share."""
