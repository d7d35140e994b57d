"""What plugins write down."""
