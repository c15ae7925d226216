"""The router: it places each sequence on workers, and moves it when one is lost."""
