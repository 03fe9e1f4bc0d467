"""How records reach the disk: their encoding, LMDB, locks and packs."""
