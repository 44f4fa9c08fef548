"""Where a decoder plans its rhymes, after "Where's the Plan?" by Ma and Rui."""
