// A step as the host lays it out. Each struct has a twin in src/gpu.
#pragma once

constexpr int BLOCK_TOKENS = 16;
constexpr int MAX_TOP_LOGPROBS = 20;

struct Row {
    int token;
    int position;
    int token_type;
    int last_seen;  // the last position that it attends to
    int blocks[2];  // hold this position's key and value, in a full layer and in a windowed one
};

// The rows of one sequence, for a recurrent layer.
struct Chunk {
    int first_row;
    int state;  // that it starts from, or negative for zeros
    int first_save;
    int saves;  // none in a chunk that only fills a graph's grid
};

struct Save {
    int end_row;
    int state;
};

// Queries of one sequence that share a KV head, and the blocks of its table that they attend to.
struct Tile {
    int first_query;
    int queries;  // none in a tile that only fills a graph's grid
    int table;    // where the sequence's block table would start, if it had every block
    int first_block;
    int end_block;
    int partial;  // where its partial result goes, or negative if it has the whole context
};

// Queries whose context was split among several tiles.
struct Merge {
    int first_query;
    int queries;
    int first_partial;
    int splits;
};

struct Sampler {
    int row;
    float sharpness;  // 1 / temperature
    int top_k;        // 0 keeps every token
    float top_p;
    float draw;    // negative for a greedy choice
    int logprobs;  // alternatives to report, or negative for no log-probabilities
    int may_end;
    float min_p;
    int forced;  // a token that is only scored, or negative
    int first_adjustment;
    int adjustment_count;
    int mask;  // where its mask starts, or negative
};

struct Adjustment {
    int token;
    float damping;  // divides a positive logit, and multiplies a negative one
    float shift;
};

struct Scored {
    int token;
    float logprob;
};

struct Choice {
    Scored chosen;  // a negative token means that the logits were not finite
    Scored top[MAX_TOP_LOGPROBS];
};
