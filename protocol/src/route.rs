//! The only routes that reach a backend. Engines keep control routes and unmetered inference
//! under `/v1` too, so these match exactly, never by prefix.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Api {
    Chat,
    Completions,
    Embeddings,
    Responses,
    Messages,
    /// Any other route that runs the model once over its input: rerank, score, classify, pooling.
    Pooling,
    /// The same among TEI's own routes.
    Tei,
    Audio,
    Tokenize,
    CountTokens,
    /// TGI's and TEI's description of themselves.
    Info,
    Generate,
    GenerateStream,
    /// TGI's `/`, which is `Generate` or `GenerateStream` as its body says. TEI embeds there.
    Compat,
}

/// The family of APIs whose error format a route uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    OpenAi,
    Anthropic,
    Tgi,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    pub path: &'static str,
    pub api: Api,
}

pub const MODELS: &str = "/v1/models";

/// All are POST, but for [`Api::Info`].
pub const ROUTES: [Route; 30] = [
    Route { path: "/v1/chat/completions", api: Api::Chat },
    Route { path: "/v1/completions", api: Api::Completions },
    Route { path: "/v1/embeddings", api: Api::Embeddings },
    Route { path: "/v1/responses", api: Api::Responses },
    Route { path: "/v1/messages", api: Api::Messages },
    Route { path: "/v1/messages/count_tokens", api: Api::CountTokens },
    Route { path: "/v1/audio/transcriptions", api: Api::Audio },
    Route { path: "/v1/audio/translations", api: Api::Audio },
    Route { path: "/v1/rerank", api: Api::Pooling },
    Route { path: "/v2/rerank", api: Api::Pooling },
    Route { path: "/rerank", api: Api::Pooling },
    Route { path: "/v1/score", api: Api::Pooling },
    Route { path: "/score", api: Api::Pooling },
    Route { path: "/classify", api: Api::Pooling },
    Route { path: "/pooling", api: Api::Pooling },
    Route { path: "/v2/embed", api: Api::Pooling },
    Route { path: "/embeddings", api: Api::Pooling },
    Route { path: "/tokenize", api: Api::Tokenize },
    Route { path: "/detokenize", api: Api::Tokenize },
    Route { path: "/decode", api: Api::Tokenize },
    Route { path: "/embed", api: Api::Tei },
    Route { path: "/embed_all", api: Api::Tei },
    Route { path: "/embed_sparse", api: Api::Tei },
    Route { path: "/predict", api: Api::Tei },
    Route { path: "/similarity", api: Api::Tei },
    Route { path: "/generate", api: Api::Generate },
    Route { path: "/generate_stream", api: Api::GenerateStream },
    Route { path: "/", api: Api::Compat },
    Route { path: "/info", api: Api::Info },
    Route { path: "/v1/classify", api: Api::Pooling },
];

impl Route {
    pub fn find(path: &str) -> Option<Self> {
        ROUTES.into_iter().find(|route| route.path == path)
    }

    /// The route that answers the same request with a stream.
    pub fn streaming(self) -> Self {
        Self::find("/generate_stream").filter(|_| self.api == Api::Generate).unwrap_or(self)
    }
}

impl Api {
    pub fn dialect(self) -> Dialect {
        match self {
            Self::Messages | Self::CountTokens => Dialect::Anthropic,
            Self::Generate | Self::GenerateStream | Self::Compat | Self::Tei | Self::Info => {
                Dialect::Tgi
            }
            _ => Dialect::OpenAi,
        }
    }

    pub fn generates(self) -> bool {
        !self.is_light() && !matches!(self, Self::Embeddings | Self::Pooling | Self::Tei)
    }

    /// Whether an engine answers it without running the model.
    pub fn is_light(self) -> bool {
        matches!(self, Self::Tokenize | Self::CountTokens | Self::Info)
    }

    /// Whether the engines that have a `cache_salt` read it on this API.
    pub fn takes_salt(self) -> bool {
        !self.is_light() && self != Self::Audio && self.dialect() != Dialect::Tgi
    }
}
