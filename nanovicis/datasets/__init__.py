"""From files to labelled images, and the cache of what the frozen networks make of them."""
