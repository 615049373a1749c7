"""The suite on a host without a network. `pack.py` runs at home, and packs the other modules for the host.

main.py      the command: holds the folder, unpacks, and hands over to call.py
packages.py  which of the packed wheels this host lacks
call.py      one call: plan, run, report, archive
pieces.py    the runs, their shards, and what fits before the deadline
host.py      what the machine is, and how many pieces it takes at once

Only call.py and what it imports may use more than the standard library as they load.
"""
