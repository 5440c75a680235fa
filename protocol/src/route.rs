//! The only routes that reach a backend. Engines keep control routes and unmetered inference
//! under `/v1` too, so these match exactly, never by prefix.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Api {
    Chat,
    Completions,
    Embeddings,
    Responses,
    Messages,
    Rerank,
    Generate,
    GenerateStream,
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

/// The inference routes, which are all POST.
pub const ROUTES: [Route; 10] = [
    Route { path: "/v1/chat/completions", api: Api::Chat },
    Route { path: "/v1/completions", api: Api::Completions },
    Route { path: "/v1/embeddings", api: Api::Embeddings },
    Route { path: "/v1/responses", api: Api::Responses },
    Route { path: "/v1/messages", api: Api::Messages },
    Route { path: "/v1/rerank", api: Api::Rerank },
    Route { path: "/v2/rerank", api: Api::Rerank },
    Route { path: "/rerank", api: Api::Rerank },
    Route { path: "/generate", api: Api::Generate },
    Route { path: "/generate_stream", api: Api::GenerateStream },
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
            Self::Messages => Dialect::Anthropic,
            Self::Generate | Self::GenerateStream => Dialect::Tgi,
            _ => Dialect::OpenAi,
        }
    }

    pub fn generates(self) -> bool {
        match self {
            Self::Embeddings | Self::Rerank => false,
            Self::Chat
            | Self::Completions
            | Self::Responses
            | Self::Messages
            | Self::Generate
            | Self::GenerateStream => true,
        }
    }
}
