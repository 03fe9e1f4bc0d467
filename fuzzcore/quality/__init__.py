"""How visible a change is. Only LPIPS needs torch."""
