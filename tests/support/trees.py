def random_parents(rng, count):
    return [rng.randrange(-1, draft) for draft in range(count)]


def ancestor_masks(parents):
    masks = []
    for draft, parent in enumerate(parents):
        masks.append((masks[parent] if parent >= 0 else 0) | 1 << draft)
    return masks
