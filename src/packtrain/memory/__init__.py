"""What a job needs of a card, what the card has, and what held it when it ran out."""
