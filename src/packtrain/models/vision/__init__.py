"""From images to the features that take their placeholders' rows."""
