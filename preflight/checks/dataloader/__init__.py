"""The dataloader stage's checks: who shares which limit, what a loader needs, and how a real one behaved."""
