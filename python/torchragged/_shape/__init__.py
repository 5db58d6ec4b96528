"""What a batch's shape is, and how each operation changes it. Nothing here touches its values."""
