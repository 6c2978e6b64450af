"""The memory that holds KV on one rank. `cache/` decides which request owns which page.

Start at `pool.py`. `cache_groups.py` says which layers share a pool, and `sizing.py` how many pages
each pool gets. `page_tables.py` keeps the requests' page numbers on the device. `staging.py` and
`checksums.py` serve the copies of pages to other workers and to other tiers.
"""
