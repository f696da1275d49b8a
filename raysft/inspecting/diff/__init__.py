"""How two stores differ, for `raysft diff`. It needs only their manifests, shards and rejects. Start in findings.py.

`hashes.py` reduces each record to a row of hashes, and `matching.py` pairs the rows of the two stores. `causes.py` and
`changes.py` then explain a few removed and changed records. `text.py` and report/diff.html put the findings into words.
"""
