"""The bootstrap service, through which the other processes find each other."""
