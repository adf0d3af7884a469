"""Help for writing settings and plugins: listings of the options, and new packages."""
