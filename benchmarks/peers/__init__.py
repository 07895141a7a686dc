"""The peers' expert layers, one file each. All of them sort the ids themselves."""
