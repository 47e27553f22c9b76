"""On the path of every Python that is started in an overlay."""
