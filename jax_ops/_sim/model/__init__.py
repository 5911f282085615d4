"""What users build a network of. Nothing here knows how it is run."""
