"""Jobs from scientific computing, timed at a sustained load."""
