"""Real chat templates, and the way of a reply from its tokens to the gateway, without a server."""
