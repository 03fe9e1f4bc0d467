"""How records reach the disk: LMDB, locks, packs, and the recovery of damaged files."""
