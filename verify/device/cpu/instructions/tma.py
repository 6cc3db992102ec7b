WRITERS: dict = {}
copy_tile = None
