// Usage: llama_cpp_oracle FILE TOKEN...
// Prints a line of the tokens at which llama.cpp stops, and then a line of its logits for each token.
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

int main(int count, char **words) {
    struct llama_model_params loading = llama_model_default_params();
    loading.n_gpu_layers = 0;
    struct llama_model *model = llama_model_load_from_file(words[1], loading);
    if (!model) return 1;

    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = 256;
    settings.n_threads = settings.n_threads_batch = 1;
    settings.type_k = settings.type_v = GGML_TYPE_F32;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context *context = llama_init_from_model(model, settings);
    if (!context) return 1;

    const struct llama_vocab *vocabulary = llama_model_get_vocab(model);
    int size = llama_vocab_n_tokens(vocabulary);
    for (int id = 0; id < size; id++)
        if (llama_vocab_is_eog(vocabulary, id)) printf("%d ", id);
    for (int at = 2; at < count; at++) {
        llama_token token = atoi(words[at]);
        if (llama_decode(context, llama_batch_get_one(&token, 1))) return 1;
        putchar('\n');
        for (int id = 0; id < size; id++) printf("%.9g ", llama_get_logits(context)[id]);
    }
}
